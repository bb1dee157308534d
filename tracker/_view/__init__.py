"""Looking at runs: finding, summarising, filtering and drawing them."""
