"""Other tools' formats for circuits."""
