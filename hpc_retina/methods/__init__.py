"""What is trained: networks, losses and one step each."""
