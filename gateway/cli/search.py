"""`a2a-gateway search`."""

import click

from gateway.cli.options import json_option, key_option, url_option
from gateway.cli.terminal import print_json, print_lines, print_table


@click.command(short_help="Find the skills that suit a need.")
@click.argument("words", nargs=-1, required=True)
@click.option("--limit", "-n", type=click.IntRange(1, 100), default=10, metavar="N", help="The most skills to show.")
@url_option
@key_option
@json_option
def search(words: tuple[str, ...], limit: int, url: str, key: str | None, as_json: bool) -> None:
    """Rank the skills that your key may use by how well they match WORDS, best first. Nothing is run.

    \b
    Example:
      a2a-gateway search give a customer their money back
    """
    from gateway.cli.remote import connect

    with connect(url, key) as client:
        found = client.call("skill.search", query=" ".join(words), limit=limit)
    if as_json:
        print_json(found)
    elif not found["skills"]:
        print_lines("No skill matches. `a2a-gateway agents` lists them all.")
    else:
        rows = [(skill["id"], f"{skill['score']:.2f}", skill["description"]) for skill in found["skills"]]
        print_table(("Skill", "Score", "Description"), rows, whole=("Skill", "Score"))
