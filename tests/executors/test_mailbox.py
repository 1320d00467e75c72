import asyncio

from keepbest.executors.ray.mailbox import Mailbox


def test_a_question_that_overtakes_its_work_does_not_get_the_answer_to_the_work_before():
    async def exchange():
        mailbox = Mailbox()
        await mailbox.post(0, "first")
        await mailbox.report(0, "of the first")
        early = await mailbox.outcomes(1, 0, 0.01)
        await mailbox.post(1, "second")
        await mailbox.report(0, "of the second")
        return early, await mailbox.outcomes(1, 0, 0.01)

    assert asyncio.run(exchange()) == (None, {0: "of the second"})
