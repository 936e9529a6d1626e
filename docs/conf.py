"""Builds the manual as a site: `sphinx-build -W docs docs/_build`, with the `docs` extra.

The pages are plain Markdown, so that they read as well in a checkout. What only a site can have is
in the `.rst` files: the table of contents, and the reference that is drawn from the docstrings and
from the commands' `--help`.
"""

import importlib.metadata
import os
import subprocess
import sys

from docutils import nodes
from sphinx.util.docutils import SphinxDirective

project = "trio-replica"
release = importlib.metadata.version(project)

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxcontrib.mermaid",
    "sphinxcontrib_trio",
]
exclude_patterns = ["_build"]

myst_heading_anchors = 4
myst_fence_as_directive = ["mermaid"]

# As in trio's docstrings, a name in backticks is a link if it is documented, and code if it is not.
default_role = "py:obj"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
napoleon_custom_sections = [("Attributes", "params_style")]  # One entry may name several.

html_theme = "sphinx_rtd_theme"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["site.css"]
smartquotes_action = "q"  # Otherwise the two hyphens of a flag would become a dash.


class CommandHelp(SphinxDirective):
    """`.. command-help:: run --help-all` shows what `trio-replica run --help-all` prints."""

    required_arguments = 1
    final_argument_whitespace = True

    def run(self):
        text = subprocess.check_output(
            [sys.executable, "-m", "trio_replica", *self.arguments[0].split()],
            env=os.environ | {"COLUMNS": "90"},
            text=True,
        )
        return [nodes.literal_block(text, text, language="text")]


def setup(app):
    app.add_directive("command-help", CommandHelp)
