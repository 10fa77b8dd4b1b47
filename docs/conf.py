from importlib.metadata import version as installed_version

project = "tissuevi"
author = "the tissuevi developers"
copyright = f"2027, {author}"
release = installed_version(project)

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
html_theme = "furo"
default_role = "literal"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
# The notebooks keep their outputs from real tissue; CI runs them on synthetic tissue.
nb_execution_mode = "off"
nb_merge_streams = True

autodoc_typehints = "none"
autodoc_member_order = "bysource"
