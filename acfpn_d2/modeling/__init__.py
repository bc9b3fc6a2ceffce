"""Modules and builders. Constructors take plain arguments; only the builders read a config."""
