"""Update the list of today's public names, or pin the surface of a release."""

import argparse

from tests.surface import pins

parser = argparse.ArgumentParser(prog="python -m tests.surface", description=__doc__)
parser.add_argument("--release", metavar="VERSION", help="Pin the imported code as this version. It is done once.")

if version := parser.parse_args().release:
    pins.write_release(version)
else:
    pins.write_names()
