"""A picture reaches the model in the same way through each protocol."""

import base64
import io

from PIL import Image

from safedecode._hosts.transformers.host import TransformersHost
from tests.hosts.transformers.test_media import seeing  # noqa: F401
from tests.server.conftest import anthropic_client


def test_each_protocol_gives_the_model_the_picture(serve, seeing):  # noqa: F811
    client = serve(TransformersHost(*seeing))

    def replies(colour):
        file = io.BytesIO()
        Image.new("RGB", (8, 8), colour).save(file, "png")
        data = base64.b64encode(file.getvalue()).decode()
        url = f"data:image/png;base64,{data}"

        def asking(**part):
            return [{"role": "user", "content": [part]}]

        chat = asking(type="image_url", image_url={"url": url})
        items = asking(type="input_image", image_url=url)
        blocks = asking(type="image", source={"type": "base64", "media_type": "image/png", "data": data})
        return {
            client.chat.completions.create(model="any", messages=chat, max_tokens=4).choices[0].message.content,
            client.responses.create(model="any", input=items, max_output_tokens=4).output_text,
            anthropic_client(client).messages.create(model="any", messages=blocks, max_tokens=4).content[0].text,
        }

    (of_red,) = replies("red")
    (of_blue,) = replies("blue")
    assert of_red != of_blue
