"""This device's part in I-EPOS, and the hours in which it trains."""
