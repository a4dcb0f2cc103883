"""R-TAP: training a model to think again only when it is unsure. docs/rtap.md defines it."""
