"""The device's side: trains bundles on local data for a coordinator."""
