"""Where bytes live: paths and URLs, the containers of arrays, and putting outputs in place."""
