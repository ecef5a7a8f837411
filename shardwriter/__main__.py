import sys

from shardwriter.cli import main

sys.exit(main())
