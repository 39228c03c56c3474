"""Tables with one example a row: from their cells to the vectors that a network takes."""
