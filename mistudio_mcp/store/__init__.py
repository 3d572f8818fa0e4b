"""The SQLite catalog, the Parquet stores and the manifests."""
