from shardwriter.cli import run

run()
