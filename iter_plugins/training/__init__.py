"""Learning from logged runs: mining, judging, the loss, the trainer and the flywheel."""
