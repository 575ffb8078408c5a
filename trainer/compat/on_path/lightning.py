"""Fulmen under the name `lightning`. Python finds this file only once the user has asked for the alias."""

from fulmen.compat.alias import take_name

take_name(__name__)
