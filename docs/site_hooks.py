"""Brings the files outside docs/ into the site, so that MkDocs checks their links too."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = {
    "README.md": "overview.md",
    "README.zh-CN.md": "overview.zh-CN.md",
    "CHANGELOG.md": "changelog.md",
}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
LINK_OUT_OF_DOCS = re.compile(r"(?<=\]\()\.\./([^)#\s]+)")


def place_in_site(path: str) -> str:
    """Return where a file of the repository lies in the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return PAGES.get(path, f"repository/{path}")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages at the top of the repository, and each other file that a page links to."""
    texts = [page.content_string for page in files.documentation_pages()]
    for name, place in PAGES.items():
        text = LINK.sub(lambda link: f"../{link[0]}", (ROOT / name).read_text("utf-8"))
        files.append(File.generated(config, place, content=text))
        texts.append(text)
    for path in {path for text in texts for path in LINK_OUT_OF_DOCS.findall(text)}:
        place = place_in_site(path)
        if place not in files.src_uris and (ROOT / path).is_file():
            files.append(File.generated(config, place, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return LINK_OUT_OF_DOCS.sub(lambda link: place_in_site(link[1]), markdown)
