"""Every method and outer optimiser in the processes that torchrun started; each saves where it ended."""

import sys
from itertools import product

import torch

from bench.hardware.cluster import joined
from bench.methods import METHODS

from .helpers import batch, network, stepper_for, take_step
from .oracles import flat


def remembering(model, x, x_adv, y, context):
    losses = torch.nn.functional.cross_entropy(model(x_adv), y, reduction="none")
    past = context.state.setdefault("past", torch.ones(context.examples))
    past[context.indices] += losses.detach()
    return losses / past[context.indices]


def squared(model, losses):
    losses().square().mean().backward()


OWN = {"remembering": remembering, "squared": squared}
CASES = [*product([*METHODS, "remembering"], ["msgd", "engm", "engm-fast"]), ("trades-awp", "squared")]


def trained(method, outer, cluster):
    """Batches of seven do not divide evenly."""
    model = network()
    given = {"batch_size": 7, "alpha": 4, "lr": 0.02, "ft_ratio": 1, "ft_rate": 1, "nft_rate": 0.01, "nft_eta": 1}
    stepper = stepper_for(model, 2, cluster, method=OWN.get(method, method), outer=OWN.get(outer, outer), **given)
    for update in range(3):
        if update == 2:
            stepper.curriculum.after_epoch(lambda: [batch(8, 7), batch(9, 7)], update)
            if stepper.takes_context:
                stepper.contexts.end_epoch()
        # In the second epoch, examples come to another process than in the first.
        stepper.contexts.batch = torch.arange(7).flip(0) if update == 2 else torch.arange(7) + 7 * update
        take_step(stepper, update, 7)
    return flat(model.parameters())


if __name__ == "__main__":
    with joined(torch.device("cpu")) as cluster:
        torch.save({case: trained(*case, cluster) for case in CASES}, f"{sys.argv[1]}/{cluster.rank}.pt")
