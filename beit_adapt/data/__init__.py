"""Images, folders and shards."""
