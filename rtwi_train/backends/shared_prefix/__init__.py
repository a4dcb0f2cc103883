"""The fast back end, which reads each prompt once for all the traces that continue it."""
