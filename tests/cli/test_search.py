async def test_search_prints_the_matching_skills(cli, served):
    await served(skills=["refund"], description="Reverses a payment")
    assert (await cli("search", "reversing", "payments")).out.splitlines()[1].split()[:2] == ["refund", "1.00"]
    assert "No skill matches" in (await cli("search", "zebra")).out
