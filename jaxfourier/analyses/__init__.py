"""The analyses, with one file for each. An analysis returns a frozen result and draws nothing."""
