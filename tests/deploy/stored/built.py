"""Written by `shapescript build`. To change it, edit the `.ss` file."""

from math import inf, nan

import einops
import torch
import torch.nn.functional as F

from shapescript.runtime import eager as _ss


def _negated(k):
    tresult, = _module.call_extern({'name': 'negated', 'doc': None, 'where': 'model.ss:17:11', 'parameters': [{'name': 'k', 'where': 'model.ss:17:19', 'type': {'kind': 'int', 'text': 'int'}}], 'generics': [], 'variables': {}, 'result': {'kind': 'int', 'text': 'int'}, 'result_variables': {}, 'extern': 'operator.neg', 'fresh': []}, k)
    return tresult


def _scaled(x, net, rest):
    return x * net[0][1][0][None, :]


def _doubled_f32(x, n):
    return x + x


def _doubled_f64(x, n):
    return x + x


def _doubled_f16(x, n):
    return x + x


def _doubled_bf16(x, n):
    return x + x


def _summary(x, n):
    t1 = _negated(n)
    return (x.sum(dim=(0,)), t1)


def _check_summary(x, n):
    _module.check_domain(x, 0.0, 1.0, '[]', {'error': 'DomainError', 'where': 'model.ss:23:12', 'message': 'argument `x` of `summary` should be Unit (values in [0, 1]), got {found}', 'bounds': [0.0, 1.0]})


def _counted(x, calls, n):
    calls = calls + 1
    return x * 2.0, calls


_module = _ss.Module({'path': 'model.ss',
 'devices': ['cpu'],
 'sources': {'model.ss': "# `make.py` stored this file's functions, structs and weights. Their digests cover this "
                         'text, so it must not change.\n'
                         '\n'
                         'devices cpu\n'
                         'dtype Wide = f64\n'
                         '\n'
                         'struct Layer:\n'
                         '    gain: [2]\n'
                         '\n'
                         'struct Net:\n'
                         '    layers: Layer[2]\n'
                         '    steps: i64[]\n'
                         '\n'
                         'struct Summary:\n'
                         '    total: []\n'
                         '    rows: int\n'
                         '\n'
                         'extern fn negated(k: int) -> int = "operator.neg"\n'
                         '\n'
                         'fn scaled(x: [... 2], net: Net) -> [... 2] = x * net.layers[1].gain\n'
                         '\n'
                         'fn doubled[T: float](x: T[n]) -> T[n] = x + x\n'
                         '\n'
                         'fn summary(x: Unit[n]) -> Summary = Summary(sum(x), negated(n))\n'
                         '\n'
                         'fn counted(x: [n], mut calls: i64[]) -> [n]:\n'
                         '    calls = calls + 1\n'
                         '    return x * 2\n'},
 'values': {'Wide': {'kind': 'dtype', 'dtype': 'f64'},
            'Layer': {'kind': 'struct',
                      'name': 'Layer',
                      'fields': {'gain': {'kind': 'tensor',
                                          'dtype': 'f32',
                                          'axes': [{'value': [2]}],
                                          'shape': '[2]',
                                          'text': '[2]'}},
                      'text': 'Layer',
                      'doc': None,
                      'where': 'model.ss:6:8'},
            'Net': {'kind': 'struct',
                    'name': 'Net',
                    'fields': {'layers': {'kind': 'list',
                                          'element': {'kind': 'struct',
                                                      'name': 'Layer',
                                                      'fields': {'gain': {'kind': 'tensor',
                                                                          'dtype': 'f32',
                                                                          'axes': [{'value': [2]}],
                                                                          'shape': '[2]',
                                                                          'text': '[2]'}},
                                                      'text': 'Layer'},
                                          'length': {'value': [2]},
                                          'text': 'Layer[2]'},
                               'steps': {'kind': 'tensor', 'dtype': 'i64', 'axes': [], 'shape': '[]', 'text': 'i64[]'}},
                    'text': 'Net',
                    'doc': None,
                    'where': 'model.ss:9:8'},
            'Summary': {'kind': 'struct',
                        'name': 'Summary',
                        'fields': {'total': {'kind': 'tensor', 'dtype': 'f32', 'axes': [], 'shape': '[]', 'text': '[]'},
                                   'rows': {'kind': 'int', 'text': 'int'}},
                        'text': 'Summary',
                        'doc': None,
                        'where': 'model.ss:13:8'}},
 'functions': {'negated': {'name': 'negated',
                           'doc': None,
                           'where': 'model.ss:17:11',
                           'parameters': [{'name': 'k',
                                           'where': 'model.ss:17:19',
                                           'type': {'kind': 'int', 'text': 'int'}}],
                           'generics': [],
                           'variables': {},
                           'result': {'kind': 'int', 'text': 'int'},
                           'result_variables': {}},
               'scaled': {'name': 'scaled',
                          'doc': None,
                          'where': 'model.ss:19:4',
                          'parameters': [{'name': 'x',
                                          'where': 'model.ss:19:11',
                                          'type': {'kind': 'tensor',
                                                   'dtype': 'f32',
                                                   'axes': ['...', {'value': [2]}],
                                                   'shape': '[... 2]',
                                                   'text': '[... 2]'}},
                                         {'name': 'net',
                                          'where': 'model.ss:19:23',
                                          'type': {'kind': 'struct',
                                                   'name': 'Net',
                                                   'fields': {'layers': {'kind': 'list',
                                                                         'element': {'kind': 'struct',
                                                                                     'name': 'Layer',
                                                                                     'fields': {'gain': {'kind': 'tensor',
                                                                                                         'dtype': 'f32',
                                                                                                         'axes': [{'value': [2]}],
                                                                                                         'shape': '[2]',
                                                                                                         'text': '[2]'}},
                                                                                     'text': 'Layer'},
                                                                         'length': {'value': [2]},
                                                                         'text': 'Layer[2]'},
                                                              'steps': {'kind': 'tensor',
                                                                        'dtype': 'i64',
                                                                        'axes': [],
                                                                        'shape': '[]',
                                                                        'text': 'i64[]'}},
                                                   'text': 'Net'}}],
                          'generics': ['...'],
                          'variables': {},
                          'result': {'kind': 'tensor',
                                     'dtype': 'f32',
                                     'axes': ['...', {'value': [2]}],
                                     'shape': '[... 2]',
                                     'text': '[... 2]'},
                          'result_variables': {}},
               'doubled': {'name': 'doubled',
                           'doc': None,
                           'where': 'model.ss:21:4',
                           'parameters': [{'name': 'x',
                                           'where': 'model.ss:21:22',
                                           'type': {'kind': 'tensor',
                                                    'dtype': 'f32',
                                                    'axes': [{'value': [1, ['n'], '*'], 'solves': ['n', 1, 0]}],
                                                    'shape': '[n]',
                                                    'text': '[n]'},
                                           'variable': 'T'}],
                           'generics': ['n'],
                           'variables': {'T': ['f32', 'f64', 'f16', 'bf16']},
                           'result': {'kind': 'tensor',
                                      'dtype': 'f32',
                                      'axes': [{'value': [1, ['n'], '*'], 'solves': ['n', 1, 0]}],
                                      'shape': '[n]',
                                      'text': '[n]'},
                           'result_variables': {'0': 'T'}},
               'summary': {'name': 'summary',
                           'doc': None,
                           'where': 'model.ss:23:4',
                           'parameters': [{'name': 'x',
                                           'where': 'model.ss:23:12',
                                           'type': {'kind': 'tensor',
                                                    'dtype': 'f32',
                                                    'axes': [{'value': [1, ['n'], '*'], 'solves': ['n', 1, 0]}],
                                                    'shape': '[n]',
                                                    'text': 'Unit[n]'}}],
                           'generics': ['n'],
                           'variables': {},
                           'result': {'kind': 'struct',
                                      'name': 'Summary',
                                      'fields': {'total': {'kind': 'tensor',
                                                           'dtype': 'f32',
                                                           'axes': [],
                                                           'shape': '[]',
                                                           'text': '[]'},
                                                 'rows': {'kind': 'int', 'text': 'int'}},
                                      'text': 'Summary'},
                           'result_variables': {}},
               'counted': {'name': 'counted',
                           'doc': None,
                           'where': 'model.ss:25:4',
                           'parameters': [{'name': 'x',
                                           'where': 'model.ss:25:12',
                                           'type': {'kind': 'tensor',
                                                    'dtype': 'f32',
                                                    'axes': [{'value': [1, ['n'], '*'], 'solves': ['n', 1, 0]}],
                                                    'shape': '[n]',
                                                    'text': '[n]'}},
                                          {'name': 'calls',
                                           'where': 'model.ss:25:24',
                                           'type': {'kind': 'tensor',
                                                    'dtype': 'i64',
                                                    'axes': [],
                                                    'shape': '[]',
                                                    'text': 'i64[]'},
                                           'mutable': True}],
                           'generics': ['n'],
                           'variables': {},
                           'result': {'kind': 'tensor',
                                      'dtype': 'f32',
                                      'axes': [{'value': [1, ['n'], '*'], 'solves': ['n', 1, 0]}],
                                      'shape': '[n]',
                                      'text': '[n]'},
                           'result_variables': {}}}}, checks='always', value_checks='debug')

__getattr__, __all__ = _module.export({
    'negated': {'': (None, _negated)},
    'scaled': {'': (None, _scaled)},
    'doubled': {'f32': (None, _doubled_f32), 'f64': (None, _doubled_f64), 'f16': (None, _doubled_f16), 'bf16': (None, _doubled_bf16)},
    'summary': {'': (_check_summary, _summary)},
    'counted': {'': (None, _counted)},
})
