"""RTWI's mathematics: reliability, the rewards made from it, and the votes."""
