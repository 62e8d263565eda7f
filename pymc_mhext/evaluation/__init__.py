"""Getting values of a slow likelihood: from workers, from a checkpoint, or by computing them."""
