"""The serial link to a board: the protocol, the shell around the design, and the host driver."""
