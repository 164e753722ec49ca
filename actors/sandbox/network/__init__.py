"""The restricted network: the addresses that a sandbox may reach, and the relays that connect it to them."""
