"""Results across runs: statistics over seeds, comparisons of arms, and tests of claims."""
