import contextlib
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from answerme_jax.core.answerer import validate_text
from answerme_jax.core.errors import InputError
from pnp.question_parsing import (
    QuestionType,
    build_caption_prefix,
    extract_counted_noun,
    is_question_echo,
    is_yes_no_question,
    parse_question,
    singularize_phrase,
)
from pnp.questions.either_or import parse_either_or


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What colour is the kettle in this photo?", "the color of the kettle is"),
        ("What's the chef slicing?", "the chef is slicing"),
        ("What are they doing?", "they are"),
        ("WHAT KIND OF TREE IS THAT", "this tree is a"),
        ("What is under the desk?", ""),
        ("How many owls?", "there are"),
        ("Who painted it?", ""),
    ],
)
def test_build_caption_prefix_question_returns_start_of_answer(question, expected):
    assert build_caption_prefix(question) == expected


@pytest.mark.parametrize(
    ("question", "question_type"),
    [
        ("Is it raining?", "yes/no"),
        ("Does the door open?", "yes/no"),
        ("Is it raining or not?", "yes/no"),
        ("Is it tea or coffee?", None),
        ("Can you tell me the brand?", None),
        ("Can you see what he holds?", None),
        ("Could you describe the room?", None),
        ("Island name?", None),
        ("How many small owls are there?", "count"),
        ("Can you tell how many owls are here?", "count"),
        ("What is the number of the bus?", None),
        ("How much is it?", None),
    ],
)
def test_question_type_is_yes_no_count_or_neither(question, question_type):
    assert is_yes_no_question(question) == (question_type == "yes/no")
    assert extract_counted_noun(question) == ("owls" if question_type == "count" else "")


@pytest.mark.parametrize(
    ("question", "choices", "expected"),
    [
        (
            "Is the red wine White or red?",
            (),
            {"white": "Is the red wine White?", "red": "Is the red wine red?"},
        ),
        (
            "Is he in a shop, or at home here?",
            (),
            {"shop": "Is he in a shop here?", "home": "Is he at home here?"},
        ),
        (
            "Is it on a pear or an apple?",
            (),
            {"pear": "Is it on a pear?", "apple": "Is it on an apple?"},
        ),
        ("Is it a cat or dog?", (), {"cat": "Is it a cat?", "dog": "Is it a dog?"}),
        (
            "Is it a cat or a dog?",
            ("a cat", "a dog"),
            {"a cat": "Is it a cat?", "a dog": "Is it a dog?"},
        ),
        ("Is it on or off?", (), {"on": "Is it on?", "off": "Is it off?"}),
        ("Which, tea or milk?", (), {"tea": "Which, is it tea?", "milk": "Which, is it milk?"}),
        (
            "Is it tea or C++ cake?",
            ("c++ cake", "tea"),
            {"tea": "Is it tea?", "c++ cake": "Is it C++ cake?"},
        ),
        ("Is it landing or taking off?", (), None),
        ("Is it raining or not?", (), None),
        ("Is it tea or tea?", (), None),
        ("Is it tea or coffee?", ("tea", "milk"), None),
        ("Is it tea or coffee?", ("tea", "coffee", "milk"), None),
        ("Is it tea or coffee?", ("tea",), None),
    ],
)
def test_parse_either_or_returns_yes_no_question_per_option(question, choices, expected):
    assert parse_either_or(question, choices) == expected


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("What kind of boat is this?", "boat", True),
        ("In which large city was this taken?", "large city", True),
        ("What kind of boat is this?", "fishing boat", False),
        ("What sport is played with this tennis racket?", "tennis", False),
        ("What colour is the orange?", "orange", False),
        ("Which of the cat and the dog is older?", "dog", False),
        ("Which side, left or right?", "right", False),
        ("What boat?", "", False),
    ],
)
def test_is_question_echo_detects_only_queried_noun_phrase(question, answer, expected):
    assert is_question_echo(question, answer) == expected


@given(st.text())
def test_build_caption_prefix_any_text_returns_string(question):
    assert isinstance(build_caption_prefix(question), str)


TYPE_BY_QUESTION = {
    "Is there a dog?": QuestionType.YES_NO,
    "Can I park here?": QuestionType.YES_NO,
    "Are there any cats or dogs?": QuestionType.YES_NO,
    "Will she answer the question?": QuestionType.YES_NO,
    "Does the card say thank you?": QuestionType.YES_NO,
    'Does the sign say "stop"?': QuestionType.YES_NO,
    "This is my kitchen. is it clean?": QuestionType.YES_NO,
    "If it rains, will he get wet?": QuestionType.YES_NO,
    "Is this st. louis?": QuestionType.YES_NO,
    "How many brown dogs are there?": QuestionType.COUNT,
    "How many people are sitting or standing?": QuestionType.COUNT,
    "What color is the man's hat?": QuestionType.COLOR,
    "What is the colour of the bus?": QuestionType.COLOR,
    "The kite is what color?": QuestionType.COLOR,
    "Is the color red or blue?": QuestionType.EITHER_OR,
    "Does the screen say yes or no?": QuestionType.EITHER_OR,
    "Describe the picture?": QuestionType.DESCRIPTION,
    "Caption this?": QuestionType.DESCRIPTION,
    "What is going on in this image?": QuestionType.DESCRIPTION,
    "Write a short caption for the photo?": QuestionType.DESCRIPTION,
    "Describe what you see in detail?": QuestionType.DESCRIPTION,
    "What do you see?": QuestionType.DESCRIPTION,
    "What is this?": QuestionType.OPEN,
    "Describe the man's shirt?": QuestionType.OPEN,
    "What is the caption?": QuestionType.OPEN,
    "What is the correct answer?": QuestionType.OPEN,
    "What does the color red mean here?": QuestionType.OPEN,
    "What is 2*3?": QuestionType.OPEN,
    "What does <div> mean?": QuestionType.OPEN,
    "Hello kitty is on what?": QuestionType.OPEN,
    "The man is holding a what?": QuestionType.OPEN,
    "Name the breed?": QuestionType.OPEN,
    "Good morning is written on what?": QuestionType.OPEN,
    "Is the man who is sitting happy?": QuestionType.YES_NO,
    "Are there 2 or more dogs?": QuestionType.YES_NO,
    "What is the total number of dogs?": QuestionType.COUNT,
}
TEMPLATES = [
    "{}",
    "  {} \r\n",
    "Question: {} Answer:",
    "Question: {} Short answer:",
    "Q: {} A:",
    "Q: Is it red? A: no\nQ: {}\nA:",
    "<image>\n{}",
    "{}\n<image>",
    "<image>\\n{}",
    "USER: <image>\n{} ASSISTANT:",
    "A chat between a user and an assistant. It is polite. USER: <image>\n{} ASSISTANT:",
    "<s>[INST] <<SYS>>\nBe nice.\n<</SYS>>\n\n{} [/INST]",
    "<|im_start|>system\nYou see well.<|im_end|>\n<|im_start|>user\n<|vision_start|><|image_pad|>"
    "<|vision_end|>{}<|im_end|>\n<|im_start|>assistant\n",
    "<bos><start_of_turn>user\n<start_of_image>{}<end_of_turn>\n<start_of_turn>model\n",
    "<|start_header_id|>user<|end_header_id|>\n\n<|image|>{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>",
    "<|user|>\n<|image_1|>\n{}<|end|>\n<|assistant|>\n",
    "User:<image>{}<end_of_utterance>\nAssistant:",
    "### Instruction:\n{}\n\n### Response:",
    "### Human: {} ### Assistant:",
    "answer en {}",
    '"{}"',
    "'{}'",
    "\u201c{}\u201d",
    "**{}**",
    "_{}_",
    "`{}`",
    "```text\n{}\n```",
    "## {}",
    "> 1. {}",
    "![photo](a.jpg)\n**Question:** {}\n**Answer:**",
    "{}\nAnswer the question using a single word or phrase.",
    "{} Answer the question using a single word or phrase.",
    "{} Please answer yes or no.",
    "{} (Answer in one word)",
    "{} (yes/no)",
    "{}\nKeep it short. Do not explain. One word only.",
    "{}\nWhen the provided information is insufficient, respond with 'Unanswerable'.",
    "{}\nLet's think step by step.",
    "{} Thanks!",
    "You are a helpful assistant. {}",
    'Answer the following question about the image: "{}"',
    "Based on the image, respond to this question with a short answer: {} Answer:",
    "Look at the picture carefully and answer the question. {}",
    "Hi there! Quick question: {}",
    "In one word, {}",
    "I have attached an image. Can you answer this? {}",
    "{}\nA short answer to the question is",
    "Q1) {}",
    '{{"question": "{}"}}',
    "Question: {}\nPlease try to answer the question with short words or phrases if possible.",
    "{}\nPlease answer concisely with short words or phrases when possible.",
    "{}\nGive a very brief answer.",
    "Use the provided image to answer the question: {} Provide your answer as short as possible:",
    'What is the answer to the following question? "{}"',
    '<image> The question "{}" can be answered using the image. A short answer is',
    "USER: Is it red? ASSISTANT: No USER: {} ASSISTANT:",
    "System: You answer questions\nUser: {}",
    "[INST] <image>\nIs it red? [/INST] No.</s>[INST] {} [/INST]",
    "<s>[INST] <Img><ImageHere></Img> [vqa] {} [/INST]",
    "###Human: <Img><ImageHere></Img> {}###Assistant:",
    "(<image>./</image>)\n{}",
    "Image-1: <image>\n{}",
    "<grounding> Question: {} Answer:",
]


@pytest.mark.parametrize(("question", "expected"), TYPE_BY_QUESTION.items())
def test_parse_question_canonical_question_keeps_text_and_has_type(question, expected):
    assert parse_question(question)[:2] == (question, expected)


@pytest.mark.parametrize("template", TEMPLATES)
def test_parse_question_wrapped_in_any_case_equals_plain_question(template):
    for question in TYPE_BY_QUESTION:
        expected = parse_question(question)
        for form in (question, question.removesuffix("?")):
            for convert_case in (str, str.upper, str.lower, str.title):
                prompt = convert_case(template.format(form))
                assert parse_question(prompt) == expected, prompt


@pytest.mark.parametrize("template", TEMPLATES)
def test_parse_question_wrapped_without_newlines_equals_plain_question(template):
    for question in ("Is there a dog?", "What color is the bus?"):
        for form in (question, question.removesuffix("?")):
            prompt = validate_text(template.format(form))
            assert parse_question(prompt) == parse_question(question), prompt


@pytest.mark.parametrize(
    "question",
    [
        "Is the statement on the board true or false?",
        "Is the man giving thanks?",
        "Is the title written in one word?",
        "What is the word for please?",
        "Thank you is written in which language?",
        "Select the tallest person. what is he wearing?",
        "You are a pedestrian. can you cross now?",
        "You must be 21 to drink this. what is it?",
        "Where is it? give the city?",
        'What word follows "user:"?',
        'The board says "question: 2+2". what is the answer?',
        "What is this? model: x200?",
        "What does the <p> tag contain?",
        "Can you write a letter with this?",
        "Would you describe the man as tall?",
    ],
)
def test_parse_question_content_that_resembles_wrapper_is_kept(question):
    assert parse_question(question).text == question


@pytest.mark.parametrize(
    ("text", "is_description"),
    [
        ("Offer a succinct explanation of the picture presented.", True),
        ("Summarize the visual content of the image.", True),
        ("A short image caption:", True),
        ("Could you use a few words to describe what you perceive in the photo?", True),
        ("Describe the image in as much detail as possible.", True),
        ("Can you describe the image briefly?", True),
        ("Can you write a caption?", True),
        ("What would be a good caption for this photo?", True),
        ("Analyze this image", True),
        ("Describe the picture on the wall.", False),
        ("Describe the person.", False),
        ("Explain this sentence.", False),
        ("Give the caption.", False),
        ("Is this a good caption?", False),
    ],
)
def test_parse_question_description_names_no_part_of_image(text, is_description):
    assert (parse_question(text).type is QuestionType.DESCRIPTION) == is_description


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Look at the picture and tell me what color the car is.", "What color is the car?"),
        ("Can you tell me how many dogs there are?", "How many dogs are there?"),
        ("Tell me how many of the dogs are brown", "How many of the dogs are brown?"),
        ("Could you please tell me if there's a dog?", "Is there a dog?"),
        ("I'd like to know what the man is holding.", "What is the man holding?"),
        ("Tell me who holds the cup that is red", "Who holds the cup that is red?"),
        ("Do you know what the sign says?", "What does the sign say?"),
        ("Tell me whether the man has a hat", "Does the man have a hat?"),
        ("Check if the door opens", "Is it true that the door opens?"),
        ("Tell me, is it raining?", "Is it raining?"),
        ("Please tell me the brand.", "What is the brand?"),
        ("count dogs", "How many dogs are there?"),
        ("Count the dogs", "How many dogs are there?"),
        ("Can you count the number of cups on the table?", "How many cups are on the table?"),
        ("Could you describe this photo, please?", "Describe this photo?"),
        ("In this image, is it raining, yes or no?", "Is it raining?"),
        ("Is it raining? Yes or no?", "Is it raining?"),
        ("Tell me where the trash can is", "Where is the trash can?"),
        ("Tell me if you think it is raining", "Do you think it is raining?"),
        ("Tell me if it has been raining", "Is it true that it has been raining?"),
        ("\uff37\uff48\uff4f is it\uff1f", "Who is it?"),
        ("What is it? Describe in detail.", "What is it?"),
        ("Describe the image. Give the details.", "Describe the image?"),
        ("is there a short answer", "Is there a short answer?"),
        ("whats that", "What's that?"),
        ("What is in\nthe picture", "What is in the picture?"),
        ("What is in <image 1>?", "What is in the image?"),
        ("Is it clean? This is my kitchen.", "This is my kitchen. is it clean?"),
        ("Context: It is May. Question: Is it warm? Answer:", "It is may. is it warm?"),
        ("This is my dog. Give its breed. Be brief.", "This is my dog. give its breed?"),
        ("It is code. If x is 5, is the output 6", "It is code. if x is 5, is the output 6?"),
        ("What is in box A: tea or rice?", "What is in box a: tea or rice?"),
    ],
)
def test_parse_question_request_returns_direct_question(prompt, expected):
    assert parse_question(prompt).text == expected


@pytest.mark.parametrize(
    "text",
    [
        "Bench surrounded by?",
        "Sunny?",
        "These boats are in a",
        "The man is holding a ___.",
        "wat is teh man holdng",
        "color of the car",
        "Any dogs here",
        "this is my kitchen is it clean",
        "True or false: the dog is brown.",
        "What does 咖啡 mean?",
        'Translate "dónde está el baño"',
        "Does it say 出口?",
        "Is El Capitan visible?",
        "Is Cafe de la Paix open?",
        "Was the die cast?",
        "Chili con carne?",
        "Jalapeño or crème fraîche?",
        "2 + 2?",
        "Point to the dog",
        "Interpret this chart",
        "price of the pizza",
        "I need the brand of this car",
        "Won't it fall",
        "True or false?",
    ],
)
def test_parse_question_unusual_english_is_accepted(text):
    assert parse_question(text).text.endswith("?")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("¿Cuántos perros hay?", "Spanish"),
        ("Question: ¿Hay un perro? Answer:", "Spanish"),
        ("De quelle couleur est la voiture ?", "French"),
        ("Y a-t-il un chien ?", "French"),
        ("Was ist das?", "German"),
        ("Wie viele Hunde sind im Bild?", "German"),
        ("O que é isso?", "Portuguese"),
        ("Di che colore è la macchina?", "Italian"),
        ("Is er een hond?", "Dutch"),
        ("Wat is dit?", "Dutch"),
        ("图片里有什么\uff1f", "in English"),
        ("Что это?", "in English"),
        ("ما هذا؟", "in English"),
        ("यह क्या है?", "in English"),
        ("Resimde kaç köpek var?", "in English"),
        ("", "ask about the image"),
        ("<image>", "ask about the image"),
        ("Answer the question using a single word or phrase.", "ask about the image"),
        ("???", "ask about the image"),
        ("12345", "English words"),
        ("asdfgh qwerty?", "English words"),
        ("blorf wibble zank", "ask about the image"),
        ("Hello!", "ask about the image"),
        ("Good morning", "ask about the image"),
        ("Thank you.", "ask about the image"),
        ("The dog is brown.", "ask about the image"),
        ("A dog on a sofa\nAnswer in one word.", "ask about the image"),
        ("https://example.com/what?id=1", "URL"),
        ("images/dog.jpg", "path"),
    ],
)
def test_parse_question_invalid_input_raises_one_line_error(text, reason):
    with pytest.raises(InputError, match=reason) as error:
        parse_question(text)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The drink is hot.", "The drink is hot?"),
        ("beverage", "Beverage?"),
        ("What is it?\nA. tea\nB. milk\nAnswer with the option's letter.", "What is it?"),
        ("What is it? A. tea B. milk Answer with the option's letter.", "What is it?"),
        ("what is it A) tea B) milk", "What is it?"),
        ("What is in cup (a) here?", "What is in cup (a) here?"),
        ("Question: What is it? Options: tea, milk Answer:", "What is it?"),
    ],
)
def test_parse_question_with_choices_accepts_statements(text, expected):
    assert parse_question(text, ["tea", "milk"])[:2] == (expected, QuestionType.CHOICE)


@pytest.mark.parametrize(
    ("choices", "options"), [((), ("tea", "milk")), (("Milk", "Tea"), ("Milk", "Tea"))]
)
def test_parse_question_either_or_has_canonical_questions(choices, options):
    expected = {option: f"Is it {option.lower()}?" for option in options}
    assert parse_question("Q: TEA OR MILK A:", choices).either_or == expected


@pytest.mark.parametrize(
    ("question", "phrase", "singular"),
    [
        ("How many brown dogs are there?", "brown dogs", "brown dog"),
        ("How many people use this bus?", "people", "person"),
        ("How many of the knives are clean?", "knives", "knife"),
        ("Count the buses.", "buses", "bus"),
        ("How many slices of pizza are left?", "slices of pizza", "slice of pizza"),
        ("How many sports balls can you see?", "sports balls", "sports ball"),
        ("How many tennis players wear hats?", "tennis players", "tennis player"),
        ("How many sheep graze there?", "sheep", "sheep"),
        ("How many are there?", "", ""),
    ],
)
def test_parse_question_count_has_counted_phrase(question, phrase, singular):
    parsed = parse_question(question)
    assert (parsed.type, parsed.counted_phrase) == (QuestionType.COUNT, phrase)
    assert parsed.counted_noun == extract_counted_noun(parsed.text)
    assert singularize_phrase(phrase) == singular


@pytest.mark.parametrize(
    "pair",
    [
        "women:woman",
        "children:child",
        "mice:mouse",
        "shelves:shelf",
        "gloves:glove",
        "olives:olive",
        "skis:ski",
        "glasses:glass",
        "vases:vase",
        "horses:horse",
        "benches:bench",
        "boxes:box",
        "axes:axe",
        "ties:tie",
        "shoes:shoe",
        "cookies:cookie",
        "puppies:puppy",
        "tomatoes:tomato",
        "menus:menu",
        "lenses:lens",
        "scissors:scissors",
        "toothbrushes:toothbrush",
        "houses:house",
        "ramen:ramen",
    ],
)
def test_singularize_phrase_plural_or_singular_returns_singular(pair):
    plural, singular = pair.split(":")
    assert singularize_phrase(plural) == singularize_phrase(singular) == singular


PROMPT_FRAGMENTS = [
    *"?.,:\n\"'(*_<[",
    *[
        "Q:",
        "A:",
        "USER:",
        "<image>",
        "how many",
        "of",
        "or",
        "the",
        "is",
        "please",
        "answer",
        "tell me",
        "count the",
        "dog",
    ],
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text() | st.lists(st.sampled_from(PROMPT_FRAGMENTS)).map(" ".join))
def test_parse_question_any_text_returns_one_line_or_raises_input_error(text):
    with contextlib.suppress(InputError):
        question = parse_question(text).text
        assert question.endswith("?")
        assert len(question.splitlines()) == 1


@pytest.mark.parametrize("prefix", ["", "how many ", "tell me what ", "count the ", '"', "Q: "])
def test_parse_question_repetitive_input_takes_linear_time(prefix):
    def measure_cpu_time(text):
        start = time.thread_time()
        with contextlib.suppress(InputError):
            parse_question(text)
        return time.thread_time() - start

    for unit in [
        "a",
        "a or ",
        "please ",
        "answer ",
        "it. a ",
        "<",
        "<a_",
        "*",
        '"',
        "? ",
        "q: ",
        "a.",
        "\n",
    ]:
        short_time, long_time = (
            min(measure_cpu_time(prefix + unit * (length // len(unit)) + "x") for _ in range(3))
            for length in (250, 2000)
        )
        # Linear time gives a ratio of 8, and quadratic time 64.
        assert long_time < 24 * short_time + 0.002, unit


def test_import_question_parsing_does_not_import_jax():
    code = "import sys, pnp.question_parsing; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
