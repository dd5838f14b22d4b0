"""From a finding to a fix: reproducers, workarounds and float16 conversion, each confirmed by running it."""
