"""The fault suite. `./dev chaos` runs it for as long as asked, and test_chaos.py runs it briefly."""
