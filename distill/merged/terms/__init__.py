"""The terms of the loss: attaching them, lining their variables up, and weighting them."""
