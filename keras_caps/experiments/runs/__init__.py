"""What the runs of every task share: their folder, training loop and errors."""
