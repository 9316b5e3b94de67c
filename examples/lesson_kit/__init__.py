"""What several of the programs in examples/ share."""
