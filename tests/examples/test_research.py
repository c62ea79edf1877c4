from tests.support.runs import journal


async def test_the_lead_reports_what_its_parallel_readers_found(example, run):
    research = example("research")
    inquiry = await run(research.lead, "Why did checkout fail, and which fixes are still open?")
    result = await inquiry.result()

    report = result.unwrap()
    assert isinstance(report, research.Report) and "waiting for the tax service" in report.answer
    assert {each.document for each in report.evidence} == {"actions.md", "architecture.md", "incident.md"}
    assert [event.step for event in await journal(inquiry, "sub_agent_started")] == [2] * 4
    assert result.usage.llm_calls == 3 + 4 * 2


def test_an_invented_quote_is_sent_back(example):
    research = example("research")
    findings = research.Findings(evidence=[{"document": "incident.md", "quote": "The disk was full."}])
    assert "doesn't say" in research.quotes_are_real(findings, {})
