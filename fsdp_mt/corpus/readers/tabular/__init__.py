"""The formats of data sets and spreadsheets, whose columns or keys may have any names."""
