import sys

from gpuonnx.cli import main

sys.exit(main())
