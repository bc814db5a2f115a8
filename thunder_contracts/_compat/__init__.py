"""Every use of a private part of another library, by library. An upgrade should break this folder alone."""
