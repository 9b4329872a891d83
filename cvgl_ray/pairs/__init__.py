"""Pair selectors: the rules that decide which query trains against which reference."""
