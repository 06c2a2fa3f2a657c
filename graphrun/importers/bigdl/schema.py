"""The fields of bigdl.proto that inference needs. Floats are packed, so they are read as bytes."""

from graphrun.importers.protobufs import message_classes

Module = message_classes(
    "bigdl",
    Module="""
        string name = 1; repeated Module subModules = 2; Tensor weight = 3; Tensor bias = 4;
        repeated string preModules = 5; string moduleType = 7; map<string, Value> attr = 8;
        string namePostfix = 11; Shape inputShape = 13; repeated Tensor parameters = 16
    """,
    Tensor="""
        int32 datatype = 1; repeated int32 size = 2; repeated int32 stride = 3; int32 offset = 4;
        bool isScalar = 7; Storage storage = 8; int32 tensorType = 10
    """,
    Storage="""
        bytes floats = 2; bytes doubles = 3; repeated bool bools = 4; repeated int32 ints = 6;
        repeated int64 longs = 7; int32 id = 9
    """,
    Value="""
        int32 i32 = 3; int64 i64 = 4; float flt = 5; double dbl = 6; string str = 7;
        bool boolean = 8; Tensor tensor = 10; Module module = 13; Named named = 14;
        Array array = 15; int32 dataFormat = 16
    """,
    Array="""
        repeated int32 i32 = 3; repeated int64 i64 = 4; repeated float flt = 5;
        repeated double dbl = 6; repeated string str = 7; repeated bool boolean = 8;
        repeated Tensor tensor = 10; repeated Module module = 13
    """,
    Named="map<string, Value> attr = 2",
    Shape="repeated int32 sizes = 3; repeated Shape parts = 4",
)["Module"]
