"""Testing edges by intervention, and reproducing those tests."""
