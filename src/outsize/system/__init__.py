"""All that differs between Linux, macOS and Windows. No other part of Outsize asks which it runs on."""
