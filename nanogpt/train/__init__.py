"""The chunk: restore, take steps, save. Nothing here touches the network."""
