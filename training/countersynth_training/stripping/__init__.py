"""Train the network that strips a head of any contrast."""
