"""KV blocks: what one holds, who holds it, and which prefixes are cached. Internal."""
