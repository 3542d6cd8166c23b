"""The processes of a run: starting them, exchanging values, and stopping them."""
