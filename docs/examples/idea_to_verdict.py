"""From an idea for a loss to a verdict: is it more robust than TRADES?

Run it with `python docs/examples/idea_to_verdict.py`. It takes about a minute on a CPU. If you stop it, the same
command goes on where it was.
"""

from torch.nn import functional as F

import bench


def pairing(model, x, x_adv, y, *, share=0.5):
    """Classify the attacked view, and pull its logits toward the clean view's. Return one loss per example."""
    clean, attacked = model(x), model(x_adv)
    return F.cross_entropy(attacked, y, reduction="none") + share * (clean - attacked).square().mean(1)


# The runs are made by worker processes, which import this file.
if __name__ == "__main__":
    # Each side is tuned on held-out training images: its rate, its decay, and `share` or TRADES's weight. Then it is
    # trained on several seeds, and attacked on the test set. For a real question, give data="cifar10" and
    # preset="rapid", and leave the trials and the seeds at their defaults.
    report = bench.versus(
        "trades",
        pairing,
        data="digits",
        epochs=5,
        steps=3,
        trials=6,
        max_seeds=3,
        out="runs/pairing-against-trades",
        progress=True,
    )
    print(report)
