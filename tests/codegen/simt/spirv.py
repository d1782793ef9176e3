"""Runs the `hlsl` target's shaders on Vulkan's first device, as SPIR-V from glslang.

python -m tests.codegen.simt.spirv 0 200       # fuzzes through it, with the fuzzer's options
"""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

from einsmith.backends.buffers import GRAIN, BufferDriver, Window
from einsmith.backends.hlsl import HlslBackend
from einsmith.backends.registry import backend_named, device_for
from einsmith.ir.expr import Param, Sym, Tensor


def spirv(source):
    with tempfile.TemporaryDirectory() as folder:
        text, binary = Path(folder, "kernel.hlsl"), Path(folder, "kernel.spv")
        text.write_text(source.text)
        options = ["-V", "-D", "-S", "comp", "-e", source.name, "--target-env", "vulkan1.0"]
        command = ["glslangValidator", *options, text, "-o", binary]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + source.text
        return binary.read_bytes()


@cache
class VulkanDriver(BufferDriver):
    """Each dispatch runs to its end, in memory that the host sees. Nothing is ever freed."""

    def __init__(self):
        import vulkan as vk

        super().__init__(device_for("hlsl"))
        self.vk, instance = vk, vk.vkCreateInstance(vk.VkInstanceCreateInfo(), None)
        physical = vk.vkEnumeratePhysicalDevices(instance)[0]
        queues = [vk.VkDeviceQueueCreateInfo(queueCount=1, pQueuePriorities=[1.0])]
        features = vk.VkPhysicalDeviceFeatures(robustBufferAccess=True)  # as Direct3D has it
        wanted = vk.VkDeviceCreateInfo(pQueueCreateInfos=queues, pEnabledFeatures=features)
        self.gpu = vk.vkCreateDevice(physical, wanted, None)
        self.queue = vk.vkGetDeviceQueue(self.gpu, 0, 0)
        self.commands = vk.vkCreateCommandPool(self.gpu, vk.VkCommandPoolCreateInfo(), None)
        shared = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        kinds = vk.vkGetPhysicalDeviceMemoryProperties(physical)
        flags = [each.propertyFlags & shared for each in kinds.memoryTypes]
        self.memory_type = flags.index(shared)

    def create(self, size):
        vk, gpu = self.vk, self.gpu
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
        buffer = vk.vkCreateBuffer(gpu, vk.VkBufferCreateInfo(size=size, usage=usage), None)
        room = vk.vkGetBufferMemoryRequirements(gpu, buffer).size
        wanted = vk.VkMemoryAllocateInfo(allocationSize=room, memoryTypeIndex=self.memory_type)
        memory = vk.vkAllocateMemory(gpu, wanted, None)
        vk.vkBindBufferMemory(gpu, buffer, memory, 0)
        return buffer, np.frombuffer(vk.vkMapMemory(gpu, memory, 0, size, 0), np.uint8)

    def write(self, buffer, offset, data):
        buffer[1][offset : offset + data.size] = data

    def read(self, buffer, offset, size):
        return buffer[1][offset : offset + size].copy()

    def synchronize(self):
        pass

    def measure(self, calls, budget):
        raise NotImplementedError

    def load(self, source, binary):
        vk, gpu, compute = self.vk, self.gpu, self.vk.VK_SHADER_STAGE_COMPUTE_BIT
        count = sum(not isinstance(each, Sym | Param) for each in source.arguments)
        kinds = [
            vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
            *[vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER] * count,
        ]
        bindings = [
            vk.VkDescriptorSetLayoutBinding(at, k, 1, compute) for at, k in enumerate(kinds)
        ]
        wanted = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        sets = [vk.vkCreateDescriptorSetLayout(gpu, wanted, None)]
        layout = vk.vkCreatePipelineLayout(
            gpu, vk.VkPipelineLayoutCreateInfo(pSetLayouts=sets), None
        )
        code = spirv(source)
        module = vk.vkCreateShaderModule(
            gpu, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None
        )
        stage = vk.VkPipelineShaderStageCreateInfo(stage=compute, module=module, pName=source.name)
        wanted = [vk.VkComputePipelineCreateInfo(stage=stage, layout=layout)]
        (pipeline,) = vk.vkCreateComputePipelines(gpu, vk.VK_NULL_HANDLE, 1, wanted, None)

        def dispatch(blocks, values):
            buffers = [self._constants(source, blocks, values)]
            buffers += [each.buffer for each in values if isinstance(each, Window)]
            self._run(pipeline, layout, self._bound(sets, kinds, buffers), blocks)

        return dispatch

    def _constants(self, source, blocks, values):
        packed = np.uint32([blocks, 0]).tobytes()
        for argument, value in zip(source.arguments, values, strict=True):
            if isinstance(value, Window):
                size = argument.dtype.itemsize if isinstance(argument, Tensor) else 4
                value = np.int32(value.origin // size)
            packed += bytes(-len(packed) % value.itemsize) + value.tobytes()
        buffer = self.create(len(packed) + -len(packed) % GRAIN)
        self.write(buffer, 0, np.frombuffer(packed, np.uint8))
        return buffer

    def _bound(self, layouts, kinds, buffers):
        vk, gpu = self.vk, self.gpu
        sizes = [vk.VkDescriptorPoolSize(kind, 1) for kind in kinds]
        wanted = vk.VkDescriptorPoolCreateInfo(maxSets=1, pPoolSizes=sizes)
        pool = vk.vkCreateDescriptorPool(gpu, wanted, None)
        wanted = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
        (bound,) = vk.vkAllocateDescriptorSets(gpu, wanted)
        for at, (kind, (buffer, data)) in enumerate(zip(kinds, buffers, strict=True)):
            whole = [vk.VkDescriptorBufferInfo(buffer, 0, data.size)]
            entry = {"dstSet": bound, "dstBinding": at, "descriptorType": kind}
            write = vk.VkWriteDescriptorSet(**entry, descriptorCount=1, pBufferInfo=whole)
            vk.vkUpdateDescriptorSets(gpu, 1, [write], 0, None)
        return bound

    def _run(self, pipeline, layout, bound, blocks):
        vk, point, rows = self.vk, self.vk.VK_PIPELINE_BIND_POINT_COMPUTE, -(-blocks // 65535)
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=self.commands, commandBufferCount=1)
        (commands,) = vk.vkAllocateCommandBuffers(self.gpu, wanted)
        vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
        vk.vkCmdBindPipeline(commands, point, pipeline)
        vk.vkCmdBindDescriptorSets(commands, point, layout, 0, 1, [bound], 0, None)
        vk.vkCmdDispatch(commands, -(-blocks // rows), rows, 1)
        vk.vkEndCommandBuffer(commands)
        vk.vkQueueSubmit(
            self.queue, 1, [vk.VkSubmitInfo(pCommandBuffers=[commands])], vk.VK_NULL_HANDLE
        )
        vk.vkQueueWaitIdle(self.queue)


@contextmanager
def running_hlsl():
    with mock.patch.object(HlslBackend, "open", lambda self, index: VulkanDriver()):
        try:
            yield
        finally:
            vars(backend_named("hlsl")).pop("_drivers", None)


if __name__ == "__main__":
    from tests.programs.fuzz import main

    with running_hlsl():
        sys.exit(main("hlsl", *sys.argv[1:]))
