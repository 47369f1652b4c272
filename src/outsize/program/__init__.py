"""From functions to flat programs, and the means to walk, prune and split them."""
