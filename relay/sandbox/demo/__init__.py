"""`relay demo`: an application's events, carried by real relay processes that crash on the way."""
