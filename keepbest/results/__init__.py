"""Working with per-example results: tables, intervals, comparisons, decisions and reports. Imports no torch."""
