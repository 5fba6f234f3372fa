import csv
import io


async def test_it_shows_totals_and_budgets_and_a_name_is_never_a_formula(cli, serve, agent):
    skills = ['=SUM(1,2)"', "a;@b"]
    one = await agent(skills=skills)
    gateway = await serve(
        agents={"one": {"url": one.url, "price": {"call": 0.00001}}}, callers={"web": {"key": "k", "budget": "2/month"}}
    )
    cli.env |= {"A2A_GATEWAY_URL": gateway.url, "A2A_GATEWAY_KEY": "k"}
    for skill in (*skills, skills[0]):
        await gateway.with_key("k").execute(skill)
    assert (await cli("usage")).out.split() == ["Caller", "Calls", "Cost", "Unreported", "web", "3", "0.00003", "3"]
    assert [*csv.reader(io.StringIO((await cli("usage", "--by", "skill", "--csv")).out))] == [
        ["skill", "calls", "inputTokens", "outputTokens", "cost", "unreported"],
        ["'=SUM(1,2)\"", "2", "", "", "0.00002", "2"],
        ["a;'@b", "1", "", "", "0.00001", "1"],
    ]
    assert (await cli("usage", "--budgets")).out.splitlines()[1].split()[:5] == [
        "web",
        "2",
        "month",
        "0.00003",
        "1.99997",
    ]
    wrong = await cli("usage", "--since", "1/2/27")
    assert wrong.code == 2 and "2027-01-31" in wrong.err
