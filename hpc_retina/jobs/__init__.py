"""One module per command: check the inputs, plan the work, hand it to the cluster layer."""
